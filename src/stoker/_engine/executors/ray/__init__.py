"""The executor whose workers are Ray actors. Ray is imported only when it is used."""
