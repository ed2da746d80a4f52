"""Instruments: time, memory and communication of one step on one rank."""
