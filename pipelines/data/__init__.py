"""From dated text, as people keep it, to splits by period."""
