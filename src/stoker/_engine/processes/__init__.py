"""Worker processes, for the user's Python code.

`maker` is the consumer's side and `child` a worker's. `pool` carries tasks and results between
them over `wire`; `pickling`, `packing` and `blocks` move a result's tensors through
shared memory. Ray's actors share `setup`, `outcomes` and `pickling`.
"""
