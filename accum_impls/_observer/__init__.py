"""Records what a training run does between its optimizer steps, and changes none of it.

`verify.watch` and the audit's probe both use it. The probe gets a copy, so its imports are relative
and its records are plain dicts.
"""
