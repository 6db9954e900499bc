"""`trainer-rank report`: a log is read, summed up, drawn, and written as one page."""
