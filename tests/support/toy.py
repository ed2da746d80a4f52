RAGGED = ["..tttttttt", ".t", "...ttt", "....", ".tttttt", "..tt", "t.t.t"]
