"""PyTorch's own worker processes, with the loader's tasks, errors and state on their queues.

They end with their rank, stop within a second, and imitate nothing. It may import the files of
`_loader` that both kinds of worker use, but nothing from threads/.
"""
