"""Rewrites the tables that the docs take from the code: each stands between two marker comments."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import click
from markdown_it import MarkdownIt

from ringwatch import metrics
from ringwatch.cli import ringwatch
from ringwatch.config.settings import OPTIONS
from ringwatch.metrics.dcgm import FIELDS
from ringwatch.metrics.family import Family
from ringwatch.metrics.gpu import READINGS
from ringwatch.model.backends import BACKENDS, MIB
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.views.templating import RUNBOOK

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = re.compile(r"(<!-- generated: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The flags with which a command finds its agent. The manual describes them once.
CONNECTION = (
    "--agent",
    "--config",
    "--token-file",
    "--status-token-file",
    "--tls-ca-file",
    "--tls-server-name",
)


def table(*rows):
    header, *body = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in rows]
    return "".join([header, "|" + " --- |" * len(rows[0]) + "\n", *body])


def code(*words):
    return ", ".join(f"`{word}`" for word in words if word)


def settings():
    rows = ((code(key), option.form, code(option.default), option.help) for key, option in OPTIONS.items())
    return table(("Key", "Form", "Default", "Meaning"), *rows)


def options_of(name):
    """A command's options by their long flags, without those of `run` that are settings."""
    options = (each for each in ringwatch.get_command(None, name).params if isinstance(each, click.Option))
    by_flag = {each.opts[-1]: each for each in options}
    return {flag: each for flag, each in by_flag.items() if name != "run" or each.name not in OPTIONS}


def flag_row(option):
    flags = (f"{flag} {option.metavar or ''}".strip() for flag in (*option.opts, *option.secondary_opts))
    is_number_or_text = type(option.default) in (int, float, str)
    default = f" Default: {code(option.default)}." if is_number_or_text else ""
    return code(*flags), re.sub(r" *\[default: (.*)\]", r" Default: \1.", option.help) + default


def variables_of(option):
    return [option.envvar] if isinstance(option.envvar, str) else option.envvar or []


def connection_flags():
    options = [options_of("history")[flag] for flag in CONNECTION]
    rows = ((*flag_row(each), code(*variables_of(each))) for each in options)
    return table(("Flag", "Meaning", "Variables"), *rows)


def command(name):
    """What `ringwatch NAME --help` says."""
    found, options = ringwatch.get_command(None, name), options_of(name)
    examples, *exit_status = (each.strip() for each in found.epilog.split("\b") if each.strip())
    heading, *calls = (line.strip() for line in examples.splitlines())
    if heading != "Examples:":
        calls.insert(0, f"# {heading}")
    parts = [inspect.cleandoc(found.help).strip(), "\n".join(["```sh", *calls, "```"]), *exit_status]
    if own := [flag_row(each) for flag, each in options.items() if flag not in CONNECTION]:
        parts.append(table(("Flag", "Meaning"), *own).strip())
    parts.append(f"It also takes {code(*(flag for flag in CONNECTION if flag in options))}.")
    return "\n\n".join(parts) + "\n"


def backends():
    rows = (
        (
            code(each.name),
            f"{each.default_interval:g} s",
            f"{each.default_timeout:g} s",
            f"{each.payload_bytes // MIB} MiB",
            str(each.max_workers),
            f"{each.timing_noise * 1000:g} ms",
        )
        for each in BACKENDS.values()
    )
    return table(
        ("Backend", "`interval`", "`probe_timeout`", "Payload", "Workers at once", "Timing noise"), *rows
    )


def findings():
    return "\n".join(finding(cause) for _, cause in sorted(CATALOGUE.items()))


def finding(cause):
    grace_period = f", once it has lasted {cause.grace_period:g} s" if cause.grace_period else ""
    return (
        f"## {cause.name}\n\nSeverity `{cause.severity}`, component `{cause.component}`{grace_period}. "
        f"{cause.meaning}\n\n**Fix:** {cause.fix}\n\n**Clears:** {cause.clears}\n"
    )


def metric_families():
    names = (f"{metrics.__name__}.{module.name}" for module in pkgutil.iter_modules(metrics.__path__))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    named = (value for value in values if isinstance(value, Family))
    families = sorted({*named, *READINGS}, key=lambda each: each.name)
    rows = ((code(each.name), code(*each.labels), each.help) for each in families)
    return table(("Metric, after `ringwatch_`", "Labels", "Meaning"), *rows)


def dcgm_fields():
    return table(("Metric", "Meaning"), *((code(each.name), each.help) for each in FIELDS))


def regenerated(text):
    """A marker names one of the functions above, and then its arguments."""
    makers = (settings, connection_flags, command, backends, findings, metric_families, dcgm_fields)
    by_name = {each.__name__: each for each in makers}

    def replacement(match):
        name, *arguments = match[2].split()
        return match[1] + by_name[name](*arguments) + match[3]

    return GENERATED.sub(replacement, text)


RUNBOOK_HEAD = """<!doctype html>
<!-- `make docs` writes this from docs/alerts.md and docs/findings.md. -->
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>ringwatch runbook</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 46rem; margin: auto; padding: 1rem; }
code, h2 { overflow-wrap: anywhere; }
</style>
"""


def runbook():
    """The alerts and the causes as one page. A link to another page becomes that page's name."""
    alerts = (DOCS / "alerts.md").read_text().partition("## Runbook\n")[2].replace("### ", "## ")
    text = f"# Alerts\n{alerts}\n# Causes\n\n{findings()}"
    text = re.sub(r"\]\(findings\.md(?:#(\w+))?\)", lambda link: f"](#{link[1] or 'causes'})", text)
    text = re.sub(r"\[([^]]+)\]\(([\w-]+\.md)[^)]*\)", r"\1 (docs/\2)", text)
    html = MarkdownIt().enable("table").render(text)
    return RUNBOOK_HEAD + re.sub(
        r"<(h\d)>(\w+)<", lambda head: f'<{head[1]} id="{head[2].lower()}">{head[2]}<', html
    )


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerated(page.read_text()))
    RUNBOOK.write_text(runbook())
