"""The places where a BatchWorker runs: this process, worker processes and Ray actors."""
