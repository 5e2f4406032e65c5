"""Students: an encoder and a head that predict a large model's answer, where answers repeat."""
