"""Where adapters come from, and how PEFT lays out their files."""
