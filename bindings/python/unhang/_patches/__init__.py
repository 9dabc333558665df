"""Changes to other packages' functions. `table` lists them all, and `apply` makes them.

Each is made when the program imports that package, which is never imported from here. The wrappers
may import `_guard`; `table`, `apply` and `imports` need only the modules at the top of the package.
"""
