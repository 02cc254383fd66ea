"""Model calls that go to the provider together, as waves, at half price."""
