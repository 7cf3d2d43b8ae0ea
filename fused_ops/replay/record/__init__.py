"""Records a program into CUDA graphs, and replays them."""
