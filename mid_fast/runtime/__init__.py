"""What every part needs of the machine: files, stored formats, hardware, processes and errors."""
