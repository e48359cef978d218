"""The files that are derived from the code. Run this to rewrite them; a test checks that they are current."""

import yaml

from support import ROOT
from tuplegrid_operator.cluster.crd import definition


def crd():
    return "# Generated from the Pipeline model by `make generate`.\n" + yaml.safe_dump(
        definition(), sort_keys=False, width=110
    )


FILES = {"charts/tuplegrid/files/crd.yaml": crd}

if __name__ == "__main__":
    for name, content in FILES.items():
        (ROOT / name).write_text(content())
