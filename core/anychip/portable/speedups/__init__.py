"""Speed-ups for any eager torch device."""
