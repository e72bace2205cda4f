"""Makes and measures time vectors, through the `registry` library. Its interface is `tvec` and `params.yaml`."""
