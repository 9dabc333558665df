"""A worker that is inside a PyTorch call when the interpreter ends does not abort the process."""

from support import run_python


def test_a_worker_that_comes_back_from_torch_during_shutdown_is_parked():
    # PyTorch retakes the GIL in a C++ destructor, and a thread's exit must not unwind through that.
    result = run_python("""
        import sys, threading, time, torch, unhang
        class SlowToFinalise:
            def __del__(self, sleep=time.sleep): sleep(0.2)
        entered = threading.Event()
        def endless(size):
            entered.set()
            while True: torch.ones(size, size).sum()
        batches = unhang.prefetch(map(endless, [64]))
        entered.wait()
        sys.slow = SlowToFinalise()
        sys.exit(3)
    """)
    assert result.returncode == 3, result.stderr
