"""The line of JSON in which a benchmark gives run.py one subject's figures."""

import json


def emit(work, subject, unit, values, cpu=None, **more):
    line = {"work": work, "subject": subject, "unit": unit, "values": values, "cpu": cpu}
    print(json.dumps(line | more), flush=True)
