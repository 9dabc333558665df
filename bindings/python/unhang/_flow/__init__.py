"""Queues, pools, read-ahead and `once`. Every waiter can be woken, and no thread is left behind.

It imports only the modules at the top of the package, and the table of patches.
"""
