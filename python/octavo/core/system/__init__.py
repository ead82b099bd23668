"""The operating system: control groups, files, a disk cache and child processes."""
