"""Changes to other packages' functions. Each is made when the program imports that package.

It may import `_guard`, and never imports a package that it changes.
"""
