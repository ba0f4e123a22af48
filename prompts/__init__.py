"""Every prompt that goalagent sends, one text file each."""
