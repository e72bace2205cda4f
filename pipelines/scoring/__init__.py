"""Scores of plans on a series' data, cached so that nothing is measured twice."""
