"""`TrainerRank.map_logits`: any function of the full logits, without ever holding them all."""
