"""Carries out an ExecutionPlan ahead of the consumer.

`epoch` joins the parts: a `Prefetcher` takes tasks from the sampler and submits them to an
`Executor`, which runs a `BatchWorker`. The sample cache and the device are stages around that.
"""
