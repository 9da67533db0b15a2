"""What makes a resumed run give the same bits: seeds, generators and threads."""
