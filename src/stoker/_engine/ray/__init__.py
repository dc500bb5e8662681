"""Ray actors, which make batches on other hosts. Ray itself is imported only on use.

`maker` serves one loop, and `troupe` keeps the actors from one loop to the next. `courier` deals
the batches out among the actors that `roster` keeps alive, and only `cluster` calls Ray.

An `actor` is sent a `brief` for each loop and a step for each batch, which it makes at its `bench`.
It answers with a `report`, whose `sightings` show whether it sees the consumer's files.
"""
