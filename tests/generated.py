"""The files that are derived from the code. Run this to rewrite them; a test checks that they are current."""

import json

import typer
import yaml

from support import ROOT
from tuplegrid.cli import app
from tuplegrid_operator.cluster.crd import definition
from tuplegrid_space import limits


def crd():
    return "# Generated from the Pipeline model by `make generate`.\n" + yaml.safe_dump(
        definition(), sort_keys=False, width=110
    )


def field_rows(schema, path=""):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        if "description" in field:
            default = f"`{json.dumps(field['default'])}`" if "default" in field else ""
            yield f"| `{path}{name}` | {default} | {field['description']} |"
        yield from field_rows(field, f"{path}{name}{'[]' if 'items' in field else ''}.")


def command_sections(group, path="tuplegrid"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from command_sections(command, f"{path} {name}")
            continue
        context = typer.Context(command, terminal_width=110, max_content_width=110)
        usage = " ".join([path, name, *command.collect_usage_pieces(context)])
        yield f"\n### `{usage}`\n\n{command.help}\n"
        for parameter in command.params:
            if parameter.help and parameter.name not in ("server", "state", "space"):
                spelling, meaning = parameter.get_help_record(context)
                yield f"- `{spelling}`: {' '.join(meaning.split())}"


def reference():
    spec = definition()["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    stated = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
    return REFERENCE.format(
        fields="\n".join(field_rows(spec)),
        commands="\n".join(command_sections(typer.main.get_command(app))),
        limits="\n".join(
            f"| {limit.what[0].upper()}{limit.what[1:]} | {limit.show(limit.most)} |" for limit in stated
        ),
    )


REFERENCE = """# Reference

Generated from the code by `make generate`.

## The Pipeline

`apiVersion: tuplegrid.dev/v1alpha1`, `kind: Pipeline`, `metadata.name`, and under `spec`:

| Field | Default | Meaning |
|---|---|---|
{fields}

## Commands

Data goes to stdout; progress and logs go to stderr. The exit status is 0 if all is done; 1 if finished with dead
letters; 2 for bad usage, spec or input; 3 if the space cannot be reached; and 128 plus the signal if interrupted.

`--server URL` names NATS. With none, `run` and `server` start their own, and other commands use the one state
folder under `./.tuplegrid`, or `--state DIR`, which overrides `TUPLEGRID_URL`. Only `run` uses a named server even with
`--state`. `--space NAME` chooses among several spaces.
{commands}

## Environment

| Variable | Meaning |
|---|---|
| `TUPLEGRID_URL` | `nats://user:password@host:4222` or `tls://...`, with more servers after commas. Options: `?ca=FILE`, `cert`, `key`, `creds`, and `replicas` for new spaces (3 on a cluster). Commands also take `k8s://NAMESPACE/RELEASE`. Other users can see a URL on a command line until the command has started, but never this. |
| `TUPLEGRID_SPACE` | As `--space`. |
| `TUPLEGRID_TOKEN` | The HTTP API's token. |
| `TUPLEGRID_NATS_SERVER` | The nats-server to embed, 2.15.1 or later. Otherwise the one on PATH is used if new enough, or one is fetched into the user's cache: Debian's build on Debian, and elsewhere the NATS project's release, checked against its checksums. |

## Limits

| What | Limit |
|---|---|
{limits}
"""  # noqa: E501

FILES = {"charts/tuplegrid/files/crd.yaml": crd, "docs/reference.md": reference}

if __name__ == "__main__":
    for name, content in FILES.items():
        (ROOT / name).write_text(content())
