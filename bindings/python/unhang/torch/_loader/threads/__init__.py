"""Threads for workers, and all that makes a thread look like a worker process.

Where the likeness fails in a way that can be seen, the user is told, with the cure. It may import
the files of `_loader` that both kinds of worker use, but nothing from processes/.
"""
