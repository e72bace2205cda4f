"""The command that `dvc.yaml` runs."""

from typing import Annotated, Literal

from typer import Argument

Name = Literal["configure", "base", "split", "train", "evaluate", "experiment", "report", "register"]


def stage(name: Name, entry: Annotated[str, Argument()] = "", item: Annotated[str, Argument()] = "") -> None:
    """Run one stage of the project in the working directory."""
    from pipelines import prepare
    from pipelines.project import Project

    project = Project()
    if name == "configure":
        prepare.configure(project)
    elif name == "base":
        prepare.fetch_base(project)
    elif name == "split":
        prepare.split_task(project, entry)
    elif name == "train":
        from pipelines.training.stage import train

        train(project, entry, item)
    elif name == "report":
        from pipelines.report.page import write_report

        write_report(project, project.report, {})
    elif name == "register":
        from pipelines.register import register

        register(project)
    else:
        from pipelines import experiments
        from pipelines.evaluate import evaluate
        from pipelines.scoring import Scorer
        from pipelines.trained import Trained
        from registry.files import write_json

        trained = Trained(project)
        scorer = Scorer(trained, project.scores)
        if name == "evaluate":
            evaluate(trained, entry, scorer)
            return
        finding = experiments.run(experiments.Setting(trained, entry, scorer), item)
        write_json(project.results(entry) / f"{item}.json", finding.model_dump(mode="json"))
        print(finding.sentence)
