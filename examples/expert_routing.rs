//! A mixture of experts, one on each rank. Every token goes to the expert that its router picks, and comes back.

use anyccl::{Config, Io, Layout};

const TOKENS: usize = 100;
const WIDTH: usize = 16;

type Token = [f32; WIDTH];

fn expert(index: usize, token: Token) -> Token {
    token.map(|value| value * (index + 2) as f32)
}

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, experts) = (comm.rank(), comm.size());
    let route = |token: &Token| (token[0] * token[0]) as usize % 7 % experts;

    // Sorted by expert, the tokens are the blocks of an all_to_all_v.
    let mut tokens: Vec<Token> = (0..TOKENS).map(|index| [(rank * TOKENS + index) as f32; WIDTH]).collect();
    tokens.sort_by_key(route);
    let mut sent = vec![0u64; experts];
    tokens.iter().for_each(|token| sent[route(token)] += WIDTH as u64);

    // Only the senders know the counts, so those go first.
    let mut received = vec![0; experts];
    comm.all_to_all(Io::new(&sent, &mut received))?;
    let [sent, received] =
        [sent, received].map(|counts| counts.into_iter().map(|count| count as usize).collect::<Vec<_>>());
    let (out, back) = (Layout::counts(&sent), Layout::counts(&received));

    let mut incoming = vec![Token::default(); received.iter().sum::<usize>() / WIDTH];
    comm.all_to_all_v(Io::new(tokens.as_flattened(), incoming.as_flattened_mut()), out, back)?;
    incoming.iter_mut().for_each(|token| *token = expert(rank, *token));
    let mut results = vec![Token::default(); TOKENS];
    comm.all_to_all_v(Io::new(incoming.as_flattened(), results.as_flattened_mut()), back, out)?;

    assert!(tokens.iter().zip(&results).all(|(token, result)| *result == expert(route(token), *token)));
    println!("expert {rank} served {} tokens", incoming.len());
    Ok(())
}
