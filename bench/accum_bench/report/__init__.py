"""What all reports share: one renderer, its templates, tables, plots and phrases."""
