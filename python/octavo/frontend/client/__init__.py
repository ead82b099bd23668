"""Starting engines, and talking to them in a thread or in other processes."""
