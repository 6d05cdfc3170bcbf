"""Runs benchmarks, prints their results, and rewrites those that the docs show.

    python -m benchmarks [--seconds N] [SECTION ...]

They start their own servers on loopback. Adapters and stores are kept under .bench/.
"""

import argparse
import signal

from benchmarks import (
    activations,
    applying,
    batches,
    catalog,
    change,
    classify,
    defaults,
    duels,
    embed,
    fleet,
    floods,
    page,
    peers,
    prefix,
    profile,
    pushes,
    real_size,
    rollouts,
    saved,
    scale,
    scrapes,
    stalls,
    start_up,
    tenants,
)

SECTIONS = {
    "1b-context": real_size.shared_context,
    "1b-stock": real_size.against_stock,
    "1b-lora": real_size.against_our_base,
    "1b-llama-cpp": real_size.against_llama_cpp,
    "1b-profile": profile.run,
    "shares": peers.against_our_base,
    "peers": peers.against_stock,
    "embeds": peers.against_prompt_embeds,
    "llama-cpp": peers.against_llama_cpp,
    "prefix": prefix.run,
    "evicted": scale.after_eviction,
    "saved": saved.run,
    "classify": classify.run,
    "embed-one": embed.against_merged,
    "embed-many": embed.against_many,
    "embed-chat": embed.beside_a_chat,
    "scale": scale.run,
    "cold-loras": scale.cold_loras,
    "tenants": tenants.run,
    "floods": floods.run,
    "change": change.run,
    "pushes": pushes.run,
    "apply": applying.run,
    "rollouts": rollouts.run,
    "batch-speed": batches.speed,
    "batch-memory": batches.memory,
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
parser.add_argument(
    "--seconds", type=float, default=duels.SECONDS, help="when to give up deciding one ratio"
)
parser.add_argument(
    "--before", default=change.BEFORE, help="the commit that `change` compares with"
)
args = parser.parse_args()
chosen, duels.SECONDS, change.BEFORE = args.sections, args.seconds, args.before
if unknown := set(chosen) - SECTIONS.keys():
    parser.error(f"there is no section {min(unknown)!r}")
# Unwind, or frozen servers would stay behind.
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.default_int_handler)
for name in chosen or SECTIONS:
    page.write(name, SECTIONS[name]())
