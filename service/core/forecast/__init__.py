"""What a pool expects: run times, machine timelines and workflow paths."""
