"""What each stage of `dvc.yaml` does with a project's folders."""
