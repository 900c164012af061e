"""CSV and other tables in text, as spreadsheets and people save them.

`sheet` finds the table in a file, and `cells` says what a cell holds. `numbers` then reads all of
its numbers, and `by_column` the columns that are asked for.
"""
