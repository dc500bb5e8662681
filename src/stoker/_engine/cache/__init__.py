"""What is kept between epochs and runs. It changes the speed and never the result."""

from stoker._engine.cache import rendezvous as meeting  # noqa: F401  Until the engine has moved.
