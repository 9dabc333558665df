"""The guard as Python sees it. It tells the core how the code ended, and the core decides the rest.

It imports only the modules at the top of the package and the table of patches, and knows no engine.
"""
