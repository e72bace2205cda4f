"""All that is needed to open what earlier releases stored. Nothing else in the code knows of their formats."""
