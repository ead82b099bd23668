"""The operating system: control groups, files, a disk cache, child processes and channels."""
