"""No thread of TensorFlow's may call into Python once the interpreter shuts down."""

import threading
import time

from dethost.graphs import runtime


def test_exit_waits_for_a_dataset_that_is_busy_between_two_callbacks():
    gate = runtime._ExitGate()
    events = []

    def prefetch():
        while time.thread_time() < 0.3:
            pass
        try:
            gate.call(events.append, "called")
        except StopIteration:
            events.append("turned away")

    thread = threading.Thread(target=prefetch)
    thread.start()
    gate.close()
    events.append("closed")
    thread.join()
    assert events == ["turned away", "closed"]
