"""The speed suite. Each pair takes turns within one run, so that both meet the same machine."""
