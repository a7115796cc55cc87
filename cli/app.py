"""The commands. Each parses, calls ``art_flat`` and prints; torch is imported only once one runs."""

import inspect
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer
from art_flat_cli import flags, printing
from art_flat_cli.flags import option
from art_flat_cli.startup import importing

from art_flat import __version__
from art_flat.errors import InputError
from art_flat.recipes import parse_value
from art_flat.settings.declaration import declared
from art_flat.settings.run import EvaluationKeywords, RecipeKeywords, SourceKeywords

app = typer.Typer(
    help="Train robust PyTorch classifiers fast, guarded against catastrophic overfitting, and prove the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"art-flat {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(cls=flags.Sectioned)
@flags.with_settings(declared(RecipeKeywords))
def fit(
    settings: dict[str, Any],
    recipe: flags.Recipe = None,
    out: Annotated[Path | None, option("DIR", "The run folder; by default a new one under runs/.")] = None,
    resume: Annotated[
        bool, flags.switch("resume", "Continue the run in --out; with more --epochs, extend it.")
    ] = False,
    overwrite: Annotated[
        bool, flags.switch("overwrite", "Replace the run in --out, once the new one is trained.")
    ] = False,
    attacks: flags.Attacks = None,
    examples: flags.Examples = None,
    onnx: Annotated[bool, flags.switch("onnx", "Write model.onnx as well.")] = False,
    tensorboard: Annotated[bool, flags.switch("tensorboard", "Log to tensorboard/ in the run folder.")] = False,
    json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Train a robust model. With no arguments: scikit-learn's digits, offline. Flags override the recipe."""
    with printing.command(quiet, "Run the command again with --resume and the same --out to continue."):
        with importing():
            from art_flat.runs import Config, fit

        Config(**settings)  # --set must not reach the function's other keywords.
        extras: dict[str, Any] = {"onnx": onnx, "tensorboard": tensorboard, "verbose": not quiet}
        extras |= {"examples": examples, **({"attacks": flags.split(attacks)} if attacks else {})}
        printing.run(fit(recipe, out=out, resume=resume, overwrite=overwrite, **extras, **settings), json)


@app.command(cls=flags.Sectioned)
@flags.with_settings(
    [
        *declared(SourceKeywords),
        *declared(EvaluationKeywords),
        "norm",
        "attacking_classes",
        "batch_size",
        "precision",
        "seed",
    ]
)
def evaluate(
    settings: dict[str, Any],
    target: Annotated[
        str, typer.Argument(help="A run folder, a model.pt2, file.py:factory with --weights, or a RobustBench model.")
    ],
    attacks: flags.Attacks = None,
    eps: Annotated[list[str] | None, option("EPS", "The radius; by default the run's. Several give a sweep.")] = None,
    examples: flags.Examples = None,
    out: Annotated[Path | None, option("PATH", "Write a page: FILE.html, or a folder for it and the JSON.")] = None,
    fail_under: Annotated[float | None, option("SHARE", "Exit with status 3 if robust accuracy is lower.")] = None,
    adversarial: Annotated[Path | None, option("FILE", "Save the adversarial examples as .npz.")] = None,
    plot: Annotated[Path | None, option("FILE", "Save the curve of a sweep as an image.")] = None,
    restart: Annotated[bool, flags.switch("restart", "Discard saved progress.")] = False,
    json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Measure robust accuracy; by default with the triage attack. Progress is saved, and picked up again."""
    with printing.command(quiet, "Run the same command again to continue."):
        if fail_under is not None and not 0 <= fail_under <= 1:
            raise InputError(f"`fail_under` is a share from 0 to 1, such as 0.6; not {fail_under:g}.")
        with importing():
            from art_flat.runs import Config, evaluate_target, shortfalls

        Config(**settings)
        radii = [radius for given in eps or [] for radius in ([given] if "=" in given else flags.split([given]))]
        options: dict[str, Any] = {"eps": radii, "examples": examples, "restart": restart, "verbose": not quiet}
        options |= settings | ({"attacks": flags.split(attacks)} if attacks else {})
        reports = evaluate_target(target, out=out, plot=plot, adversarial=adversarial, **options)
        printing.reports(reports, json)
        printing.gate([] if fail_under is None else list(shortfalls(reports, fail_under)))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders; several are overlaid.")],
    out: Annotated[
        Path | None, option("FILE", "By default the run's report.html, or ./report.html for several.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about runs."""
    with printing.command():
        with importing():
            from art_flat.runs import write_report

        print(write_report(runs, out or (runs[0] if len(runs) == 1 else Path()) / "report.html"))


@app.command(cls=flags.Sectioned)
@flags.with_settings(declared(RecipeKeywords).keys() - {"seed"})
def compare(
    settings: dict[str, Any],
    grid: Annotated[str | None, typer.Argument(help="A TOML file, or a shipped grid such as flat-table1.")] = None,
    methods: Annotated[list[str] | None, option("A,B", "One row for each method.")] = None,
    vary: Annotated[
        list[str] | None, option("KEY=A,B", "Repeat the rows for each value, as in method.lam=1,2.")
    ] = None,
    seeds: Annotated[list[str] | None, option("0,1,2", "The seeds of each row.")] = None,
    attacks: flags.Attacks = None,
    examples: flags.Examples = None,
    recipe: flags.Recipe = None,
    only: Annotated[list[str] | None, option("ROW", "Run this row alone; may be repeated.")] = None,
    minutes: Annotated[float | None, option("N", "Stop training after about this long.")] = None,
    out: Annotated[Path | None, option("DIR", "By default comparisons/GRID.")] = None,
    json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Run a grid of methods, settings and seeds, and tabulate it. Finished cells are skipped."""
    base = settings | ({"recipe": recipe} if recipe else {})
    with printing.command(quiet, "Run the same command again to continue."):
        with importing():
            from art_flat import compare as comparing

        changes = {
            "base": base,
            "rows": [{"method": method} for method in flags.split(methods)],
            "vary": {key: [parse_value(v) for v in flags.split([values])] for key, values in flags.pairs(vary)},
            "seeds": flags.split(seeds),
            "columns": flags.split(attacks),
            "examples": examples,
        }
        plan = comparing.Grid.read(grid, **{key: value for key, value in changes.items() if value or value == 0})
        folder = out or Path("comparisons") / Path(grid or "grid").stem
        printing.comparison(
            comparing.compare(plan, folder, only=only or (), minutes=minutes, verbose=not quiet), folder, json
        )


@app.command()
def submit(
    run: Annotated[Path, typer.Argument(help="A run folder, evaluated with --attacks autoattack.")],
    title: Annotated[str, option("TEXT", "The paper's title.")] = "",
    authors: Annotated[str, option("TEXT", "Its authors, separated by commas.")] = "",
    link: Annotated[str, option("URL", "Its address.")] = "",
    venue: Annotated[str, option("TEXT", "Where it appeared.")] = "arXiv",
    name: Annotated[str | None, option("NAME", "The entry's name; by default from the author, year and title.")] = None,
    extra_data: Annotated[bool | None, typer.Option(help="Whether other data went into the model.")] = None,
    records: Annotated[Path | None, option("DIR", "A clone of RobustBench, to rank against.")] = None,
    data: Annotated[str | None, option("NAME|PATH", "The evaluated data, if not the run's own.")] = None,
    out: Annotated[Path | None, option("DIR", "By default submission/ in the run folder.")] = None,
    draft: Annotated[bool, flags.switch("draft", "Build from a partial evaluation, with no claim.")] = False,
    json: flags.Json = False,
) -> None:
    """Write and verify a RobustBench submission folder. Nothing is sent."""
    with printing.command():
        with importing():
            from art_flat.runs import submit

        paper = {"title": title, "authors": authors, "link": link, "venue": venue}
        done = submit(run, out=out, name=name, draft=draft, extra_data=extra_data, records=records, data=data, **paper)
        printing.submission(done, json)


@cache
def keywords() -> set[str]:
    """Every keyword that some command takes as a flag."""
    return {
        name for command in (fit, evaluate, report, compare, submit) for name in inspect.signature(command).parameters
    }


def main() -> None:
    app(prog_name="art-flat")
