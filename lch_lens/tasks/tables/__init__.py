"""Reading a task from a table: finding its columns, and interpreting their cells."""
