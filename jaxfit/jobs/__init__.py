"""Whole tasks: arrays in, one result out."""
