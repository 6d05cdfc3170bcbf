"""`make sweep`: compares a miniature of every shared architecture with PEFT, switch by switch."""
