"""Documents to records, records to rows, and rows to tar bytes. Nothing here reads or writes a file."""
