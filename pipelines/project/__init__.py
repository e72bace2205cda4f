"""A project's settings and generated files: `params.yaml`, `dvc.yaml` and the layout of its outputs."""
