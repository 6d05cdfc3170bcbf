"""Runs benchmarks, and writes their results into the docs.

    python -m benchmarks [SECTION ...]

They start their own servers on loopback. Adapters and stores are kept under .bench/.
"""

import argparse
import signal

from benchmarks import (
    activations,
    catalog,
    classify,
    defaults,
    fleet,
    page,
    peers,
    prefix,
    pushes,
    saved,
    scale,
    scrapes,
    stalls,
    start_up,
    tenants,
)

SECTIONS = {
    "peers": peers.run,
    "prefix": prefix.run,
    "saved": saved.run,
    "classify": classify.run,
    "scale": scale.run,
    "tenants": tenants.run,
    "pushes": pushes.run,
    "scrapes": scrapes.run,
    "activations": activations.run,
    "defaults": defaults.run,
    "start-up": start_up.run,
    "fleet": fleet.run,
    "catalog": catalog.run,
    "stalls": stalls.run,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}")
chosen = parser.parse_args().sections
if unknown := set(chosen) - SECTIONS.keys():
    parser.error(f"there is no section {min(unknown)!r}")
# Unwind, or frozen servers would stay behind.
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.default_int_handler)
for name in chosen or SECTIONS:
    page.write(name, SECTIONS[name]())
