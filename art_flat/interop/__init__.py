"""How ART's classifiers and other libraries' attacks are put together."""
