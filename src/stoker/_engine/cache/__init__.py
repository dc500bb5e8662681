"""What is kept between epochs and runs. It changes the speed and never the result."""
