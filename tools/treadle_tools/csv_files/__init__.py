"""Reading CSV files as people save them.

A CSV file does not say where its table begins and ends, nor what `1.234` or `01/02/03` means. `rows` splits
the text into cells, `layout` finds the table among them, and `columns` gives each column a type, using
`numbers` and `dates`. A column is converted only where that is certain and loses nothing. Otherwise it stays
text, and a note says why. Every line that is left out gets a note too.
"""
