"""Operations that some target lacks, written once, in Cubelet. Legalisation inlines them."""
